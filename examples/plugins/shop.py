"""A shop with a slow payment, for resume.py. Its ledger lives in the worker."""

import asyncio

import toolq

LEDGER: list[str] = []


@toolq.tool(risk="write")
async def charge(order: str, euros: int) -> str:
    """Charges the customer's card."""
    LEDGER.append(order)
    await asyncio.sleep(2)
    return f"Charged {euros} euros."


@toolq.tool(risk="read", repeatable=True)
def count_charges(order: str) -> int:
    """How often an order was charged."""
    return LEDGER.count(order)
