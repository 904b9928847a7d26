scrape_configs:
  - job_name: baton
    scrape_interval: 15s
    authorization: # leave this out if the server has no --api-key
      credentials_file: baton-api-key # beside this file
    static_configs:
      - targets: ["127.0.0.1:8000"] # every frontend
