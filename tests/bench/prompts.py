"""Requests of the kinds that people send. Each round of a benchmark takes the next of a kind."""

CHAT = [
    "Why is the sky blue in the daytime but red at sunset? Explain it to a curious teenager.",
    "I have a free weekend and a small budget. Suggest a plan for two days in a city that is new to me.",
    "What should I think about before I adopt a dog? I live in a flat and work from home.",
]

CODE = [
    "Write a Python function that merges two sorted lists into one sorted list, with a docstring and tests.",
    "Write a C function that counts the words in a file, and a main function that calls it.",
    "Write a JavaScript class for a least-recently-used cache with get and put methods.",
]

GIBBERISH = [
    "Go on with these random letters: xq zvk wjh pqf yxg kzt",
    "Go on with this random key: 7Gq+Zx9/Lk2vW0pYt3Rj8mXc",
    "List unrelated rare words, with no sentence: quoin, zymurgy, fjeld,",
]

# Plain text, not a chat: asked to repeat a sentence, some models reword it.
_SENTENCE = "The old grey ferry left the harbour at nine, with twelve goats, a piano and no captain on board."
COPYING = f"{_SENTENCE} {_SENTENCE} {_SENTENCE} The old"

_INVENTORY = '''class Inventory:
    """Counts the items in a warehouse."""

    def __init__(self):
        self.stock = {}

    def add(self, name, count):
        if count <= 0:
            raise ValueError("count must be positive")
        self.stock[name] = self.stock.get(name, 0) + count

    def remove(self, name, count):
        if self.stock.get(name, 0) < count:
            raise ValueError("not enough in stock")
        self.stock[name] -= count

    def report(self):
        for name in sorted(self.stock):
            print(f"{name}: {self.stock[name]}")
'''

_LETTER = """Dear Ms Example,

Thank you for your letter of the third of March. We are sorry that the parcel arived late and that two \
of the plates were broken. Our warehouse has already packed a new set, which will leave tomorow morning \
and should reach you within three working days. You do not need to send the broken plates back. We have \
also returned the cost of delivery to your acount, and you should see it there by the end of the week. \
If anything else is wrong with your order, please write to us again and we will put it right as quickly \
as we can.

Yours sincerely,
The customer service team
"""

_SETTINGS = """{
  "name": "weather-station",
  "version": "2.4.1",
  "server": {"host": "localhost", "port": 8080, "timeout_seconds": 30},
  "sensors": [
    {"kind": "temperature", "unit": "celsius", "interval_seconds": 60},
    {"kind": "humidity", "unit": "percent", "interval_seconds": 120},
    {"kind": "pressure", "unit": "hectopascal", "interval_seconds": 300}
  ],
  "logging": {"level": "info", "file": "station.log", "keep_days": 14}
}
"""

# Asked less bluntly, a small model talks about the file instead of editing it.
EDITING = [
    f"```python\n{_INVENTORY}```\n\nRepeat this code with stock renamed to items. Output only the code.",
    f"{_LETTER}\nRepeat this letter with its spelling mistakes corrected. Output only the letter.",
    f"```json\n{_SETTINGS}```\n\nRepeat this JSON with the port changed to 9090. Output only the JSON.",
]
