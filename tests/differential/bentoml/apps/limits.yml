services:
  Limited:
    traffic:
      timeout: 2
      max_concurrency: 8
