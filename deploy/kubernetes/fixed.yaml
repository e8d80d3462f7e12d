# One run on two pods, which needs both. docs/kubernetes.md says what to create first.

# This gives pod 0 the name psenet-fixed-0.psenet-fixed.
apiVersion: v1
kind: Service
metadata:
  name: psenet-fixed
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/instance: psenet-fixed}
---
# Paddle's own ports ask for no key, so only the job's pods may reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: psenet-fixed
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: psenet-fixed}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: psenet-fixed}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: psenet-fixed
spec:
  completionMode: Indexed # a pod's index is its --node-rank
  completions: 2 # these two are --nnodes
  parallelism: 2
  successPolicy:
    rules: [{succeededIndexes: "0"}] # node 0 saves the run
  backoffLimit: 6 # for the failures that no rule names. A failed run fails each of its pods
  podFailurePolicy:
    rules:
      - action: Ignore # the pod was preempted, or its machine drained or lost
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore # stopped by a signal, and saved
        onExitCodes: {operator: In, values: [75]}
      - action: FailJob # wrong input
        onExitCodes: {operator: In, values: [2]}
  template:
    metadata:
      labels: {app.kubernetes.io/name: psenet, app.kubernetes.io/instance: psenet-fixed}
    spec:
      subdomain: psenet-fixed
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # for a step, a save and its upload
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: psenet
          image: psenet # yours, from deploy/Dockerfile
          workingDir: /work
          args: # of `psenet`. A `command` would replace the image's init process
            - train
            - config/config.py
            - --resume
            - --checkpoint=s3://$(BUCKET)/$(JOB)
            - --nnodes=2
            - --master=$(JOB)-0.psenet-fixed:7000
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
