"""The echo program on asyncio's streams, run by uvloop."""

import uvloop
from echo_asyncio import main

uvloop.run(main())
