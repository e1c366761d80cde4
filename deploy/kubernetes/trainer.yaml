# What a training job needs in order to report. Copy `env` and the spool into your own.
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: trainer
          image: registry.example.com/trainer:1
          env:
            - {name: RLVITALS_URL, value: "http://rlvitals:9747"}
            - name: RLVITALS_TOKEN
              valueFrom: {secretKeyRef: {name: rlvitals-tokens, key: push}}
            - {name: RLVITALS_SPOOL_DIR, value: /spool/rlvitals}
          volumeMounts:
            - {name: spool, mountPath: /spool}
      volumes:
        # This outlives a container, but not the pod. The checkpoints' volume is a better place.
        - {name: spool, emptyDir: {}}
