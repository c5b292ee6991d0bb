apiVersion: v2
name: hotdesk
description: Nodes of the hotdesk model server, with HAProxy in front as their one queue
type: application
version: 0.1.0
kubeVersion: ">=1.25.0-0"
