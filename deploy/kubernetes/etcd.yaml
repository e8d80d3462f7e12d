# An etcd of one member, for all elastic jobs of a namespace. Training goes on while it restarts.
# Do not use the etcd that Kubernetes itself keeps its state in.

apiVersion: v1
kind: Service
metadata:
  name: psenet-etcd
spec:
  selector: {app.kubernetes.io/name: psenet-etcd}
  ports:
    - {name: client, port: 2379}
---
# It asks for no password, so only psenet's pods may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: psenet-etcd
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: psenet-etcd}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: psenet}
      ports:
        - port: 2379
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: psenet-etcd
spec:
  serviceName: psenet-etcd
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: psenet-etcd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: psenet-etcd}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # etcd takes any variable that begins with ETCD_ for an option
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: etcd
          image: psenet-etcd # yours, from deploy/Dockerfile, or any other with etcd 3.4 or later
          workingDir: /work
          command:
            - etcd
            - --data-dir=data/etcd
            - --listen-client-urls=http://$(POD_IP):2379
            - --advertise-client-urls=http://psenet-etcd:2379
            - --listen-peer-urls=http://$(POD_IP):2380
            - --auto-compaction-retention=24h
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          readinessProbe:
            httpGet: {path: /health, port: 2379}
            periodSeconds: 2
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /work/data}
  volumeClaimTemplates: # a leader's term is a revision of etcd, so revisions must never start over
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
