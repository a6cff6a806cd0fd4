"""`--processes`: several routers behind one client port and one admin port."""
