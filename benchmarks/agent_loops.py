"""The same agent loop in Perdure and in a hand-written workflow.

A contender is an async context manager that yields `run(run_id)`, which returns the final reply.
"""

import json
from contextlib import asynccontextmanager
from datetime import timedelta

from openai import AsyncOpenAI
from pydantic import BaseModel
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

import perdure
from benchmarks.contenders import HAND, OURS, unique
from benchmarks.relay import between_steps
from perdure import END, START, Message, Model, Strategy, tool

OURS_EFFECTS = f"{OURS}, @tool.effect"
PYDANTIC_AI, OPENAI_AGENTS = "Pydantic AI on Temporal", "OpenAI Agents on Temporal"
MODEL, INSTRUCTIONS, QUESTION = "stand-in", "Use the tool.", "Add the squares of 1 to 10."
MINUTE = timedelta(minutes=1)


def square_tool(contender):
    async def square(number: int) -> int:
        """Squares a number."""
        await between_steps(contender)
        return number * number

    return square


def openai_client(url):
    return AsyncOpenAI(base_url=url, api_key="stand-in", max_retries=0)  # Temporal retries.


class Chat(BaseModel):
    messages: list[Message]
    reply: str = ""


@asynccontextmanager
async def ours(address, store, url, *, effects=False):
    square = tool.effect(square_tool(OURS_EFFECTS)) if effects else tool(square_tool(OURS))
    strategy, model = Strategy(unique(), Chat), Model(MODEL, base_url=url)
    agent = strategy.agent(
        "agent", model=model, instructions=INSTRUCTIONS, tools=[square], output="reply"
    )
    strategy.chain(START, agent, END)
    client = await perdure.connect(address, store=store)

    async def run(run_id):
        started = await client.start(strategy, Chat(messages=[Message.user(QUESTION)]), id=run_id)
        return (await started.result()).reply

    async with perdure.Worker(client, [strategy]):
        yield run


@workflow.defn(sandboxed=False)
class Loop:
    @workflow.run
    async def run(self, question: str) -> str:
        messages = [
            {"role": "system", "content": INSTRUCTIONS},
            {"role": "user", "content": question},
        ]
        while True:
            reply = await workflow.execute_activity("ask", messages, start_to_close_timeout=MINUTE)
            messages.append(reply)
            if not reply.get("tool_calls"):
                return reply["content"]
            for call in reply["tool_calls"]:
                result = await workflow.execute_activity(
                    call["function"]["name"],
                    json.loads(call["function"]["arguments"])["number"],
                    start_to_close_timeout=MINUTE,
                )
                messages.append(
                    {"role": "tool", "tool_call_id": call["id"], "content": str(result)}
                )


@asynccontextmanager
async def hand_written(address, url):
    client, queue, openai = await Client.connect(address), unique(), openai_client(url)
    square = square_tool(HAND)
    schema = {"type": "object", "properties": {"number": {"type": "integer"}}}
    function = {"name": "square", "description": square.__doc__, "parameters": schema}

    @activity.defn
    async def ask(messages: list[dict]) -> dict:
        completion = await openai.chat.completions.create(
            model=MODEL, messages=messages, tools=[{"type": "function", "function": function}]
        )
        return completion.choices[0].message.model_dump(exclude_none=True)

    async def run(run_id):
        return await client.execute_workflow(Loop.run, QUESTION, id=run_id, task_queue=queue)

    activities = [ask, activity.defn(square)]
    async with openai, Worker(client, task_queue=queue, workflows=[Loop], activities=activities):
        yield run
