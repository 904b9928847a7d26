# One pod with a frontend, a prefill worker and a decode worker.
# Never run on a cluster. docs/deploying.md says what has been checked, and makes the Secret.
apiVersion: v1
kind: ConfigMap
metadata:
  name: baton
data:
  BATON_MODEL: HuggingFaceTB/SmolLM2-1.7B-Instruct
  BATON_MAX_MODEL_LEN: "8192"
  BATON_SHUTDOWN_TIMEOUT: "120" # terminationGracePeriodSeconds must leave room for it
  BATON_LOG_FORMAT: json
---
apiVersion: v1
kind: Service
metadata:
  name: baton
spec:
  selector: {app: baton, component: server}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: baton, component: server}
  template:
    metadata:
      labels: {app: baton, component: server}
    spec:
      enableServiceLinks: false # link variables would start with BATON_, like settings
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 135
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: baton
          image: baton:0.1.0
          args: [serve, --prefill=1, --decode=1]
          envFrom:
            - configMapRef: {name: baton}
          env:
            - name: BATON_API_KEY
              valueFrom: {secretKeyRef: {name: baton, key: api-key}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: baton, key: hf-token, optional: true}}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe: # the port opens once the model is downloaded, which may take 30 minutes
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # after SIGTERM new requests get a 503, so let the Service drop the pod first
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "8", memory: 16Gi}
            limits: {cpu: "8", memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
