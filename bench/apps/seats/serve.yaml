applications:
  - {name: a, route_prefix: /a, import_path: "bench.apps.seats.serve:app"}
  - {name: b, route_prefix: /b, import_path: "bench.apps.seats.serve:app"}
