apiVersion: v2
name: tandem
description: A server for vision-language models, in three tiers that scale independently
type: application
version: 0.1.0
appVersion: 0.1.0
# The gateway's preStop sleep needs 1.30.
kubeVersion: ">=1.30.0-0"
