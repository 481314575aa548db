"""`s4ext bench peers`: the evaluator beside other inference engines, each at its best."""
