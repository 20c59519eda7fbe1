#![no_main]

weft_fuzz::target!(TRACE_RECORDS);
