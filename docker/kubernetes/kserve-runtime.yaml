# A runtime for each InferenceService with the model format "keras" or "tfjs". Set the image to your own build.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: layerserve
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - name: keras
      autoSelect: true
    - name: tfjs
      autoSelect: true
  protocolVersions: [v1, v2]
  containers:
    - name: kserve-container
      image: layerserve:0.1.0
      args: ["{{.Name}}=/mnt/models", "--port=8080", "--store=/tmp/store"]
      ports:
        - containerPort: 8080
          protocol: TCP
      resources:
        requests:
          cpu: "1"
          memory: 1Gi
        limits:
          cpu: "1"
          memory: 1Gi
      readinessProbe:
        httpGet:
          path: /v2/health/ready
          port: 8080
      securityContext:
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      volumeMounts:
        - name: tmp
          mountPath: /tmp
  volumes:
    - name: tmp
      emptyDir: {}
