"""What steers a cluster in Ray: `ray.init`, `serve.run`, `serve.status` and the like."""
