#![no_main]

weft_fuzz::target!(PRIVATE_DATA);
