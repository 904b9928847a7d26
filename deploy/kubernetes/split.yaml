# A frontend, and pools of prefill and decode workers that join it.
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
  selector: {app: baton, component: frontend}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-join
spec:
  publishNotReadyAddresses: true # the frontend is not ready until workers have joined it
  selector: {app: baton, component: frontend}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-frontend
spec:
  replicas: 1 # a worker serves only the frontend that answers it; several frontends need NATS
  strategy:
    type: Recreate # while the old pod runs, a new pod would get no workers and never be ready
  selector:
    matchLabels: {app: baton, component: frontend}
  template:
    metadata:
      labels: {app: baton, component: frontend}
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
          args: [serve, --workers=0, "--min-workers=prefill=1,decode=1"]
          envFrom:
            - configMapRef: {name: baton}
          env:
            - name: BATON_API_KEY
              valueFrom: {secretKeyRef: {name: baton, key: api-key}}
            - name: BATON_CLUSTER_TOKEN
              valueFrom: {secretKeyRef: {name: baton, key: cluster-token}}
            - name: BATON_ADVERTISE_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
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
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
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
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-prefill
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: baton, component: prefill}
  template:
    metadata:
      labels: {app: baton, component: prefill}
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
          args: [worker, --role=prefill, "--join=http://baton-join:8000"]
          envFrom:
            - configMapRef: {name: baton}
          env:
            - name: BATON_API_KEY # for the probe
              valueFrom: {secretKeyRef: {name: baton, key: api-key}}
            - name: BATON_CLUSTER_TOKEN
              valueFrom: {secretKeyRef: {name: baton, key: cluster-token}}
            - name: BATON_ADVERTISE_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: baton, key: hf-token, optional: true}}
          startupProbe: # a worker has no HTTP port, so this asks whether the frontend lists it
            exec:
              command:
                - sh
                - -c
                - baton status --json --url http://baton-join:8000 | grep -qF "\"$HOSTNAME\""
            periodSeconds: 10
            timeoutSeconds: 15
            failureThreshold: 180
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
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-decode
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: baton, component: decode}
  template:
    metadata:
      labels: {app: baton, component: decode}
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
          args: [worker, --role=decode, "--join=http://baton-join:8000"]
          envFrom:
            - configMapRef: {name: baton}
          env:
            - name: BATON_API_KEY # for the probe
              valueFrom: {secretKeyRef: {name: baton, key: api-key}}
            - name: BATON_CLUSTER_TOKEN
              valueFrom: {secretKeyRef: {name: baton, key: cluster-token}}
            - name: BATON_ADVERTISE_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: baton, key: hf-token, optional: true}}
          startupProbe: # a worker has no HTTP port, so this asks whether the frontend lists it
            exec:
              command:
                - sh
                - -c
                - baton status --json --url http://baton-join:8000 | grep -qF "\"$HOSTNAME\""
            periodSeconds: 10
            timeoutSeconds: 15
            failureThreshold: 180
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {cpu: "4", memory: 16Gi}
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
