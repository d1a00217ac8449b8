# The annotations are ingress-nginx's. Another controller needs the same: no buffering, long reads and large bodies.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: tokenloft
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
spec:
  ingressClassName: nginx
  tls:
    - hosts: [llm.example.com]
      secretName: tokenloft-tls
  rules:
    - host: llm.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: tokenloft, port: {name: http}}
