# Autoscaled replicas with one shared store. Set the image to your own build, and create the API key first:
#     kubectl create secret generic layerserve --from-literal=api-key="$(openssl rand -hex 24)"
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: layerserve-store
spec:
  accessModes: [ReadWriteMany]  # without ReadWriteMany storage, set LAYERSERVE_STORE to s3://BUCKET/PREFIX
  resources:
    requests:
      storage: 20Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: layerserve
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: layerserve
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: layerserve
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8501"
    spec:
      enableServiceLinks: false  # service links would set LAYERSERVE_PORT to the Service's URL
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45  # the preStop delay, then the server's 30 s drain timeout
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: layerserve
          image: layerserve:0.1.0
          ports:
            - name: http
              containerPort: 8501
          env:
            - name: LAYERSERVE_LOG_FORMAT
              value: json
            - name: LAYERSERVE_API_KEY
              valueFrom:
                secretKeyRef:
                  name: layerserve
                  key: api-key
          resources:  # the limits set the number of threads and the memory budget
            requests:
              cpu: "2"
              memory: 2Gi
            limits:
              cpu: "2"
              memory: 2Gi
          startupProbe:
            httpGet:
              path: /v2/health/ready
              port: http
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet:
              path: /v2/health/ready
              port: http
            periodSeconds: 5
          livenessProbe:
            httpGet:
              path: /v2/health/live
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:  # waits for the Service to stop routing requests to this pod
              exec:
                command: [sleep, "5"]
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: store
              mountPath: /data
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: store
          persistentVolumeClaim:
            claimName: layerserve-store
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: layerserve
spec:
  selector:
    app.kubernetes.io/name: layerserve
  ports:
    - name: http
      port: 8501
      targetPort: http
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: layerserve
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: layerserve
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: 70
