# For KubeRay 1.5.1 or later, with the image of the Dockerfile. See docs/cluster.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: shardserve
spec:
  serveConfigV2: |
    proxy_location: HeadOnly
    applications:
      - name: shardserve
        route_prefix: /
        import_path: deployments.app:build
        args:
          model: HuggingFaceTB/SmolLM2-1.7B-Instruct
          device: cuda
          tensor_parallel_shards: 2
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # so that no shard is placed here
      template:
        spec:
          containers:
            - name: head
              image: &image shardserve:0.1.0  # as you have pushed it
              # Keys such as HF_TOKEN and SHARDSERVE_API_KEY.
              envFrom: &secrets [{secretRef: {name: shardserve}}]
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                envFrom: *secrets
                resources:
                  limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "2"}
