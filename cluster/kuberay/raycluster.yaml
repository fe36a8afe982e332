# A standing cluster for `fairray submit`: a head, and up to eight GPU workers that come and go with the jobs.
# Set the image, and make the Secret `fairray-site` first; see docs/deploy.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: fairray, namespace: fairray}
spec:
  rayVersion: "2.61.0"
  # The operator draws the token, into a Secret named after the cluster.
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300
    securityContext: &unprivileged
      runAsNonRoot: true
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
  headGroupSpec:
    serviceType: ClusterIP
    # The head runs the jobs' drivers, which need memory, disk and the site's keys, and no training.
    rayStartParams: {num-cpus: "0"}
    template:
      metadata: &ours
        labels: {app.kubernetes.io/part-of: fairray}
      spec:
        restartPolicy: Never
        containers:
          - name: head
            image: &image registry.example.com/fairray:0.1.0-cuda
            envFrom: [{secretRef: {name: fairray-site}}]
            securityContext: *unprivileged
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            resources:
              requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 50Gi}
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        metadata: *ours
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: worker
              image: *image
              securityContext: *unprivileged
              resources:
                requests: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1", ephemeral-storage: 50Gi}
                limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
