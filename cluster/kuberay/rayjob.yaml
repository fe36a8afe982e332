# One job on a cluster of its own. Its GPU workers go when they are idle; its head stays until you delete the job.
# Set the image and the job file, and make the Secret `fairray-site` first; see docs/deploy.md.
apiVersion: v1
kind: ConfigMap
metadata: {name: fairray-train, namespace: fairray}
data:
  job.yaml: |
    name: scans
    data:
      manifest: s3://my-bucket/scans/manifest.csv
      images: s3://my-bucket/scans/images.tar
      text: note
      label: disease
      subject: patient
      attributes: [sex]
      prompts: {no: a healthy scan, yes: a scan with a lesion}
    fairness: {attributes: [sex]}
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: fairray-train, namespace: fairray}
spec:
  entrypoint: >-
    fairray train /etc/fairray/job.yaml
    --set cluster.workers=2 --set cluster.device=cuda --set cluster.wait_minutes=20
  submissionMode: K8sJobMode
  # fairray restarts lost workers itself, and a retry here would repeat a user's error too.
  backoffLimit: 0
  # If the bucket is down when the job ends, the head has the only copy of the run.
  shutdownAfterJobFinishes: false
  submitterPodTemplate:
    metadata: &ours
      labels: {app.kubernetes.io/part-of: fairray}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: submitter
          image: &image registry.example.com/fairray:0.1.0-cuda
          securityContext: &unprivileged
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {cpu: "1", memory: 1Gi}
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300, securityContext: *unprivileged}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        metadata: *ours
        spec:
          restartPolicy: Never
          volumes: [{name: job, configMap: {name: fairray-train}}]
          containers:
            - name: head
              image: *image
              envFrom: [{secretRef: {name: fairray-site}}]
              securityContext: *unprivileged
              volumeMounts: [{name: job, mountPath: /etc/fairray, readOnly: true}]
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              resources:
                requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 50Gi}
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 0
        maxReplicas: 2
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
