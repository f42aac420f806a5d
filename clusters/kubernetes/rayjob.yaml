# Needs KubeRay 1.6 or later. See ../README.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rayfl
  namespace: rayfl
spec:
  entrypoint: rayfl run /home/rayfl/examples/quickstart.yaml --out /runs/quickstart
  backoffLimit: 3  # each retry gets a new cluster, and resumes from --out
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {}
      template:
        spec: &pod
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            fsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: REPLACE-WITH-YOUR-IMAGE
              resources:
                limits: {cpu: "4", memory: 8Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: runs}
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec: *pod
