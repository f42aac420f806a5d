# What outlives a job: the namespace, its firewall, and the volume for run folders.
apiVersion: v1
kind: Namespace
metadata:
  name: rayfl
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rayfl
  namespace: rayfl
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
    - from:  # the operator asks the head how the job is doing
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: kuberay
      ports:
        - {protocol: TCP, port: 8265}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: runs
  namespace: rayfl
spec:
  accessModes: [ReadWriteMany]  # add a storageClassName that offers it
  resources:
    requests:
      storage: 50Gi
