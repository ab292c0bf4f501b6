# A StatefulSet, so that a pod that comes back finds its model and its KV cache.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: lockstep-daemon
spec:
  serviceName: lockstep-daemon
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: lockstep-daemon}
  template:
    metadata:
      labels: {app: lockstep-daemon}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      automountServiceAccountToken: false
      # --drain-timeout, and then the flush to /kv.
      terminationGracePeriodSeconds: 180
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        # Otherwise every start changes the mode of each cached page.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: daemon
          image: lockstep
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            # Named, so that a pod without a working GPU fails and does not serve from its CPU.
            - --worker=cuda:0
            - --kv-dir=/kv
            - --kv-dir-size=45G
            - --drain-timeout=120
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: huggingface, key: token, optional: true}
          ports:
            - {name: http, containerPort: 8080}
          # The KV cache in host memory is sized from the limit, so all of it is requested.
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          # An hour for the download, during which nothing listens.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: kv, mountPath: /kv}
  volumeClaimTemplates:
    - metadata: {name: models}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
    - metadata: {name: kv}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep-daemon
spec:
  clusterIP: None
  selector: {app: lockstep-daemon}
  ports:
    - {name: http, port: 8080}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lockstep-daemon
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: lockstep-daemon}
