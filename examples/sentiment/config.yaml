http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: sentiment
    route_prefix: /sentiment
    import_path: sentiment:app
    deployments:
      - name: Sentiment
        num_replicas: 2
        max_queued_requests: 100
