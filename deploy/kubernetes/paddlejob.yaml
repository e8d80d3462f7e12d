# One run on two pods, under Kubeflow's training operator 1.x. docs/kubernetes.md says what to create first.

# Paddle's own ports ask for no key, so only the job's pods may reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: psenet-paddlejob
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: psenet-paddlejob}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: psenet-paddlejob}
---
apiVersion: kubeflow.org/v1
kind: PaddleJob
metadata:
  name: psenet-paddlejob
spec:
  runPolicy:
    backoffLimit: 20 # the restarts of all pods together, whatever their exit codes
  paddleReplicaSpecs:
    Worker:
      replicas: 2 # psenet reads this, and the master, from the operator's variables
      restartPolicy: OnFailure # ExitCode retries only codes from 128, so it would end the job at a 75
      template:
        metadata:
          labels: {app.kubernetes.io/name: psenet, app.kubernetes.io/instance: psenet-paddlejob}
        spec:
          terminationGracePeriodSeconds: 120 # for a step, a save and its upload
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: paddle # the operator requires this name
              image: psenet # yours, from deploy/Dockerfile
              workingDir: /work
              args: # of `psenet`. A `command` would replace the image's init process
                - train
                - config/config.py
                - --resume
                - --checkpoint=s3://$(BUCKET)/$(JOB)
              ports:
                - {name: master, containerPort: 7000}
              env:
                - name: JOB
                  valueFrom:
                    fieldRef: {fieldPath: "metadata.labels['app.kubernetes.io/instance']"}
                - name: PSENET_JOB_KEY
                  valueFrom:
                    secretKeyRef: {name: psenet-key, key: key}
              envFrom:
                - secretRef: {name: psenet-s3} # BUCKET, and the AWS_* variables
              resources:
                requests: {cpu: 4, memory: 8Gi}
                limits: {cpu: 4, memory: 8Gi} # for a rank on each of two GPUs, add nvidia.com/gpu: 2
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: config, mountPath: /work/config}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: config
              configMap: {name: psenet-config}
            - name: shm # for the loader's workers. It counts as the pod's memory
              emptyDir: {medium: Memory, sizeLimit: 2Gi}
