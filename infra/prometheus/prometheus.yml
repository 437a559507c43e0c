# For one machine. Relative paths start from this file's folder.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: distrec-server
    authorization: {credentials_file: token}
    static_configs:
      - {targets: ["127.0.0.1:8000"], labels: {model: trial}}
  # Up only while a job runs.
  - job_name: distrec-ray
    static_configs:
      - {targets: ["127.0.0.1:9108"], labels: {model: trial}}
