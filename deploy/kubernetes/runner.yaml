# First: kubectl -n belljar create secret generic belljar-github --from-file=token=FILE
apiVersion: v1
kind: ConfigMap
metadata:
  name: belljar-github
  namespace: belljar
data:
  github.toml: |
    metrics = "0.0.0.0:9464"

    [github]
    repository = "OWNER/NAME"
    slots = 2
    token_file = "/etc/secret/token"

    [resources]
    cpus = 2
    memory = "4G"
    timeout = "2h"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: belljar-github
  namespace: belljar
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: belljar-github
  template:
    metadata:
      labels:
        app.kubernetes.io/name: belljar-github
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # Longer than the job timeout, so that a rollout cancels no job.
      terminationGracePeriodSeconds: 7500
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        # Add the number of the group that owns /dev/kvm on the nodes, unless anyone may open it.
        supplementalGroups: []
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: belljar
          image: registry.example.com/belljar:0.1.0
          args: [runner, github, --config=/etc/runner/github.toml, --vmm=kvm]
          ports:
            - {name: metrics, containerPort: 9464}
          readinessProbe:
            httpGet: {path: /metrics, port: metrics}
          resources:
            limits:
              cpu: 4
              memory: 9Gi
              # A device plugin grants /dev/kvm under this name.
              devices.kubevirt.io/kvm: 1
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: runner, mountPath: /etc/runner, readOnly: true}
            - {name: secret, mountPath: /etc/secret, readOnly: true}
            - {name: state, mountPath: /home/belljar/.local}
      volumes:
        - name: runner
          configMap: {name: belljar-github}
        - name: secret
          secret: {secretName: belljar-github}
        - name: state
          emptyDir: {}
