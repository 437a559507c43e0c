"""`helm test`: the server at the given address must recommend items to an unknown user."""

import json
import os
import sys
from urllib.request import Request, urlopen

headers = {"Authorization": f"Bearer {os.environ['DISTREC_TOKEN'].strip()}", "Content-Type": "application/json"}
with urlopen(Request(f"{sys.argv[1]}/v1/recommend", b'{"user_id": "helm-test"}', headers), timeout=30) as response:
    body = json.load(response)
print(f"{body['model_version']} listed {len(body['items'])} items")
sys.exit(not body["items"])
