# For `serve run serve.yaml` and `serve deploy serve.yaml`. See docs/cluster.md.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1  # before opening it with 0.0.0.0, set SHARDSERVE_API_KEY on the head node
  port: 8000

applications:
  - name: shardserve
    route_prefix: /
    import_path: deployments.app:build
    # The settings of docs/serving.md. The dashboard shows them, so keys come from the environment.
    args:
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      device: cuda
      tensor_parallel_shards: 2
