# A fit on Kubernetes, for the Dask operator: kubectl apply -f daskjob.yaml
# Replace the image (see Dockerfile) and the bucket. The secret dkcode-s3 holds AWS_ACCESS_KEY_ID
# and AWS_SECRET_ACCESS_KEY. A runner that is restarted goes on from its checkpoint.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: dkcode-fit
spec:
  job:
    spec:
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 120
      containers:
        - name: fit
          image: &image registry.example.org/dkcode
          command: [dkcode, fit, kmeans, "s3://my-bucket/data.zarr", -k, "256"]
          args: [-o, "s3://my-bucket/model.npz", --cluster, $(DASK_SCHEDULER_ADDRESS)]
          envFrom: &keys
            - secretRef: {name: dkcode-s3}
  cluster:
    spec:
      worker:
        replicas: 8
        spec:
          containers:
            - name: worker
              image: *image
              command: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "4"]
              args: [--memory-limit, 8GB, --dashboard-address, "127.0.0.1:0"]
              envFrom: *keys
              resources:
                limits: {cpu: "4", memory: 8Gi}
      scheduler:
        spec:
          containers:
            - name: scheduler
              image: *image
              # To see the dashboard: kubectl port-forward SCHEDULER_POD 8787
              command: [dask, scheduler, --dashboard-address, "127.0.0.1:8787"]
              ports:
                - {name: tcp-comm, containerPort: 8786, protocol: TCP}
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: dkcode-fit
            dask.org/component: scheduler
          ports:
            - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
---
# The operator's cluster has no TLS, and whoever reaches it can run code. So only its own pods may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dkcode-fit
spec:
  podSelector: &own
    matchLabels: {dask.org/cluster-name: dkcode-fit}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *own
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
