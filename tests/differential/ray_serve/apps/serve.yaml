http_options:
  host: 127.0.0.1
  request_timeout_s: 5
applications:
  - name: returns
    route_prefix: /returns
    import_path: plain:returns_app
    deployments:
      - {name: returns, ray_actor_options: {num_cpus: 0}}
  - name: mirror
    route_prefix: /mirror
    import_path: plain.mirror_app
    deployments:
      - {name: mirror, ray_actor_options: {num_cpus: 0}}
  - name: life
    route_prefix: /life
    import_path: plain:build_life
    args: {greeting: ha, times: "2"}
    runtime_env:
      env_vars: {FROM_APP: app, FROM_BOTH: app}
    deployments:
      - name: Life
        user_config: {from: file}
        logging_config: {log_level: DEBUG}
        ray_actor_options:
          num_cpus: 0.1
          runtime_env:
            env_vars: {FROM_DEPLOYMENT: deployment, FROM_BOTH: deployment}
  - name: shop
    route_prefix: /mirror/shop
    import_path: shop:app
  - name: graph
    route_prefix: /graph
    import_path: graph:app
  - name: limits
    route_prefix: /limits
    import_path: limits:app
    deployments:
      - {name: Narrow, ray_actor_options: {num_cpus: 0}}
