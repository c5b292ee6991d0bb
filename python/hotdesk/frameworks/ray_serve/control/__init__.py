"""Ray's calls that control a cluster: `ray.init`, `serve.run`, `serve.status` and the like."""
