/* Puts the model and its inputs in flash. The runtime needs a model aligned to 64 bytes. */
    .section .rodata.model, "a"
    .global model_start, model_end
    .balign 64
model_start:
    .incbin "model.dlg"
model_end:

    .section .rodata.inputs, "a"
    .global inputs_start, inputs_end
inputs_start:
    .incbin "inputs.bin"
inputs_end:
