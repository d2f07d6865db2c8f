{"text": "the great"}
{"text": "dreadful quite a film story story"}
{"text": "great very"}
