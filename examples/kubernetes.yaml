# Trains on two pods with one GPU each. It needs no operator, only Kubernetes 1.24 or later.
# It passes Kubernetes' schemas, but has not been run on a real cluster. docs/kubernetes.md explains it.
#
#   openssl rand -hex 32 | kubectl create secret generic train --from-file=secret=/dev/stdin
#   kubectl apply -f examples/kubernetes.yaml
#   kubectl logs -f -l job-name=train --prefix
---
# Gives each pod a name that the others can look up. The first is train-0.train.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
# The run and its checkpoints, which must outlast the first pod. Only that pod writes here, but a Job gives all its
# pods the same volumes. Without storage that many can mount, drop this claim and give --storage-path an s3:// URI.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: train
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 20Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed  # each pod finds its number in JOB_COMPLETION_INDEX
  completions: 2
  parallelism: 2
  backoffLimit: 6  # a pod that dies is replaced, and rejoins
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 30  # raise it if a checkpoint takes longer
      containers:
        - name: train
          image: registry.example.com/your-image:1  # with trainwire, your framework and train.py
          command: [trainwire, run]
          args:
            - --nnodes=2
            - --master-addr=train-0.train
            - --name=train  # a run of this name resumes, so change it to start afresh
            - --storage-path=/runs
            - --max-restarts=3
            - train.py
          env:
            - name: TRAINWIRE_SECRET
              valueFrom:
                secretKeyRef: {name: train, key: secret}
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: train}
        - name: shared-memory
          emptyDir: {medium: Memory}
