apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloft-worker
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tokenloft, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenloft, app.kubernetes.io/component: worker}
    spec:
      containers:
        - name: tokenloft
          image: tokenloft
          args: [worker]
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
