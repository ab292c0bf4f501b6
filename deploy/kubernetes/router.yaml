# vllm-router watches the daemons' pods, and sends a request where its prefix has been before.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep-router
spec:
  # Each replica would know only of the prefixes that it has routed itself.
  replicas: 1
  selector:
    matchLabels: {app: lockstep-router}
  template:
    metadata:
      labels: {app: lockstep-router}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "29000"}
    spec:
      serviceAccountName: lockstep-router
      terminationGracePeriodSeconds: 130
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: lockstep-router
          args:
            - --host=0.0.0.0
            - --port=8080
            - --prometheus-host=0.0.0.0
            - --prometheus-port=29000
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8080
            - --selector=app=lockstep-daemon
            - --policy=cache_aware
            # With the default of 64, one daemon has a whole batch more than another before the cache gives way.
            - --balance-abs-threshold=16
            # Retries may go to the same dead daemon until its breaker opens, which by default is too late.
            - --retry-max-retries=5
            - --cb-failure-threshold=2
            - --cb-timeout-duration-secs=10
            - --health-check-interval-secs=5
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 29000}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          # The Service needs a moment to stop sending connections.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep
spec:
  selector: {app: lockstep-router}
  ports:
    - {name: http, port: 8080}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lockstep-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lockstep-router
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: lockstep-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: lockstep-router}
subjects:
  - {kind: ServiceAccount, name: lockstep-router}
