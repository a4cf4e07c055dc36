"""A support agent: it looks up an order, answers the customer, and files a ticket.

    sapwood serve HuggingFaceTB/SmolLM2-1.7B-Instruct
    pip install openai
    python examples/support_agent.py [http://127.0.0.1:8000/v1]

Any model works: calls and tickets fit their schemas even when a small one reasons badly.
"""

import sys
from typing import Literal

import openai
from pydantic import BaseModel, Field

ORDERS = {"A123": "Left the warehouse on Monday, and arrives on Friday."}
MAX_ROUNDS = 3


class FindOrder(BaseModel):
    """Finds where an order is."""

    order_id: str = Field(pattern=r"^A[0-9]{3}$")


class Ticket(BaseModel):
    topic: Literal["delivery", "refund", "other"]
    needs_a_person: bool


TOOLS = [openai.pydantic_function_tool(FindOrder, name="find_order")]


def main(url="http://127.0.0.1:8000/v1"):
    client = openai.OpenAI(base_url=url, api_key="unused")
    settings = {"model": client.models.list().data[0].id, "temperature": 0, "max_tokens": 1024}
    messages = [
        {"role": "system", "content": "You work at a shop's support desk. Be brief."},
        {"role": "user", "content": "Where is my order A123?"},
    ]

    # The first round must look something up, and the last must not.
    for choice in ["required", *["auto"] * (MAX_ROUNDS - 2), "none"]:
        reply = client.chat.completions.create(
            messages=messages, tools=TOOLS, tool_choice=choice, **settings
        ).choices[0]
        if reply.finish_reason != "tool_calls":
            break
        messages.append(reply.message)
        for call in reply.message.tool_calls:
            order_id = FindOrder.model_validate_json(call.function.arguments).order_id
            result = ORDERS.get(order_id, f"Error: there is no order {order_id}.")
            print(f"{call.function.name}({order_id}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    print("Agent:", reply.message.content)

    messages.append({"role": "assistant", "content": reply.message.content})
    messages.append({"role": "user", "content": "File a ticket for this conversation."})
    filed = client.chat.completions.parse(messages=messages, response_format=Ticket, **settings)
    print(repr(filed.choices[0].message.parsed))


if __name__ == "__main__":
    main(*sys.argv[1:])
