# One sidecar for a namespace's runs. It needs the Secret rlvitals-tokens: see docs/deploy.md.
apiVersion: v1
kind: Service
metadata:
  name: rlvitals
  labels: {app: rlvitals}
spec:
  selector: {app: rlvitals}
  ports:
    - {name: http, port: 9747, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rlvitals
spec:
  serviceName: rlvitals
  replicas: 1 # Each replica would have its own SQLite database.
  selector:
    matchLabels: {app: rlvitals}
  template:
    metadata:
      labels: {app: rlvitals}
    spec:
      enableServiceLinks: false # Service links would set RLVITALS_PORT to a tcp:// address.
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: sidecar
          image: registry.example.com/rlvitals:0.1.0 # Your build of deploy/Dockerfile.
          ports:
            - {name: http, containerPort: 9747}
          env:
            - name: RLVITALS_PUSH_TOKEN
              valueFrom: {secretKeyRef: {name: rlvitals-tokens, key: push}}
            - name: RLVITALS_READ_TOKEN
              valueFrom: {secretKeyRef: {name: rlvitals-tokens, key: read}}
            - name: RLVITALS_ADMIN_TOKEN
              valueFrom: {secretKeyRef: {name: rlvitals-tokens, key: admin}}
            - name: RLVITALS_PUBLIC_URL # Where links lead: here, to `kubectl port-forward`.
              value: http://127.0.0.1:9747
          # No liveness probe: a restart mends no full disk, and must not cut a migration short.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: scratch, mountPath: /tmp}
            - {name: scratch, mountPath: /home/rlvitals, subPath: home}
      volumes:
        - {name: scratch, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec: # Use block storage: SQLite's write-ahead log does not work over NFS.
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
