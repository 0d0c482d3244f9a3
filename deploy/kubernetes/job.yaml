apiVersion: v1
kind: ConfigMap
metadata:
  name: belljar-job
  namespace: belljar
data:
  job.toml: |
    repository = "https://github.com/OWNER/NAME.git"
    command = ["python3", "-m", "unittest"]

    [resources]
    cpus = 2
    memory = "2G"
    timeout = "1h"
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: belljar-results
  namespace: belljar
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: belljar-job
  namespace: belljar
spec:
  backoffLimit: 3
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      # Retry in a new pod only on exit code 125, which means that belljar itself failed.
      - action: FailJob
        onExitCodes:
          operator: NotIn
          values: [125]
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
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
          args: [job, /etc/job/job.toml, --vmm=kvm, "--out=/results/$(POD)"]
          env:
            - name: POD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
          resources:
            limits:
              cpu: 2
              memory: 2560Mi
              # A device plugin grants /dev/kvm under this name.
              devices.kubevirt.io/kvm: 1
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: job, mountPath: /etc/job, readOnly: true}
            - {name: results, mountPath: /results}
            - {name: state, mountPath: /home/belljar/.local}
      volumes:
        - name: job
          configMap: {name: belljar-job}
        - name: results
          persistentVolumeClaim: {claimName: belljar-results}
        - name: state
          emptyDir: {}
