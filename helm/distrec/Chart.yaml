apiVersion: v2
name: distrec
description: Scheduled retraining of recommenders on KubeRay, with serving and monitoring
type: application
version: 0.1.0
appVersion: 0.1.0
