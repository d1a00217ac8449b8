# Replicas also migrate, one at a time. This job keeps a failure in one place, where a pipeline can wait for it.
apiVersion: batch/v1
kind: Job
metadata:
  name: tokenloft-migration
spec:
  ttlSecondsAfterFinished: 300  # a Job cannot be changed, so it must be gone before the next apply
  backoffLimit: 4
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenloft, app.kubernetes.io/component: migration}
    spec:
      restartPolicy: Never
      containers:
        - name: tokenloft
          image: tokenloft
          args: [migrate, --no-input]
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
