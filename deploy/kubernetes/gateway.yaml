# Needs the Gateway API's CRDs and a controller for it. To use a Gateway that you have, keep only the route.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: tokenloft
spec:
  gatewayClassName: my-gateway-class  # one that `kubectl get gatewayclass` lists
  listeners:
    - name: https
      protocol: HTTPS
      port: 443
      hostname: llm.example.com
      tls:
        mode: Terminate
        certificateRefs:
          - name: tokenloft-tls
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: tokenloft
spec:
  parentRefs:
    - name: tokenloft
  hostnames: [llm.example.com]
  rules:
    - backendRefs:
        - {name: tokenloft, port: 80}
      timeouts:
        request: 0s  # none: a reply can take longer than any controller's default
