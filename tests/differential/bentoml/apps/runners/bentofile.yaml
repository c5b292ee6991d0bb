service: "service:svc"
