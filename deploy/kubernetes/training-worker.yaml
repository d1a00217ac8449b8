# Runs fine-tuning jobs, one at a time, on a GPU of its own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloft-training
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tokenloft, app.kubernetes.io/component: training}
  strategy:
    type: Recreate  # so that an update needs no spare GPU
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenloft, app.kubernetes.io/component: training}
    spec:
      terminationGracePeriodSeconds: 120
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: tokenloft
          image: tokenloft
          args: [worker, --queues, training]
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
