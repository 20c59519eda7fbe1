#![no_main]

weft_fuzz::target!(IBACM_MESSAGES);
