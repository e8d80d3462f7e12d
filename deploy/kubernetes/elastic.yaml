# One run on two to four pods, any of which may be lost. It needs an etcd, such as that of etcd.yaml.
# docs/kubernetes.md says what to create first.

# Paddle's own ports ask for no key, so only the job's pods may reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: psenet-elastic
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: psenet-elastic}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: psenet-elastic}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: psenet-elastic
spec:
  completionMode: Indexed
  parallelism: 4 # MAX of --nnodes
  # The other indexes replace those that fail. With none left, a Job that has a failed index may end as failed.
  completions: 8
  successPolicy:
    rules: [{succeededCount: 1}] # a pod exits with 0 only once the run has ended, so wait for no other
  backoffLimitPerIndex: 3 # for the failures that no rule names. Counted apart, they cannot end the other pods
  podFailurePolicy:
    rules:
      - action: Ignore # the pod was preempted, or its machine drained or lost
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore # stopped by a signal, and saved
        onExitCodes: {operator: In, values: [75]}
      - action: FailIndex # wrong input. It may be a newcomer's alone, so the others go on
        onExitCodes: {operator: In, values: [2]}
  template:
    metadata:
      labels: {app.kubernetes.io/name: psenet, app.kubernetes.io/instance: psenet-elastic}
    spec:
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
            - --nnodes=2:4
            - --master=etcd://psenet-etcd:2379/$(JOB)
            - --node-timeout=1800 # how long fewer than MIN wait, before they exit with 1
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
