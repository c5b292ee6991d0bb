api_server:
  workers: 1
  timeout: 20 # The older spellings of traffic.timeout and of http.cors.
  cors:
    enabled: true
    access_control_allow_origin: "${ORIGIN:-https://unset.example}"
runners:
  resources:
    cpu: 1
  batching:
    max_batch_size: 64
  model:
    workers_per_resource: 2
