# An int8 model on an emulated Cortex-M4. See "With no operating system" in docs/embedding.md.
# Run it in the folder where you ran `delegate new mychip --native` and `pip install ./mychip`:
#     make -f PATH/examples/cortex_m/Makefile
BACKEND := mychip
OUT := build/cortex_m

HERE := $(dir $(lastword $(MAKEFILE_LIST)))
RUNTIME := $(HERE)../../runtime
# picolibc's start-up code and linker script. Its output goes to the debugger, here QEMU, by semihosting.
# The smaller, integer-only printf would cut the 64-bit numbers in error messages to 32 bits.
COMPILE := arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb --specs=picolibc.specs --oslib=semihost --crt0=semihost \
	-std=c11 -Os -ffunction-sections -fdata-sections -Wall -Wextra -Wno-unused-parameter -pedantic -Werror \
	-DPICOLIBC_FLOAT_PRINTF_SCANF -DDLG_BARE -DDLG_ONE_READER -I$(RUNTIME)/include
# An STM32F405's flash and main RAM.
MEMORY := __flash=0x08000000 __flash_size=1M __ram=0x20000000 __ram_size=128K
SOURCES := $(wildcard $(RUNTIME)/src/*.c)
OBJECTS := $(SOURCES:$(RUNTIME)/src/%.c=$(OUT)/runtime/%.o) $(OUT)/backend.o $(OUT)/main.o $(OUT)/files.o
HEADERS := $(wildcard $(RUNTIME)/*/*.h)

.DELETE_ON_ERROR:
.PHONY: run sizes

run: $(OUT)/firmware.elf
	qemu-system-arm -machine netduinoplus2 -nodefaults -display none -kernel $< \
		-chardev stdio,id=out -semihosting-config enable=on,chardev=out < /dev/null

sizes: $(OUT)/firmware.elf
	python $(HERE)sizes.py $(OUT)/firmware.map

$(OUT)/firmware.elf: $(OBJECTS)
	$(COMPILE) $(MEMORY:%=-Wl,--defsym=%) -Wl,--gc-sections,--fatal-warnings,-Map=$(OUT)/firmware.map $^ -o $@

$(OUT)/runtime/%.o: $(RUNTIME)/src/%.c $(HEADERS) | $(OUT)/runtime
	$(COMPILE) -c $< -o $@

$(OUT)/backend.o: $(BACKEND)/native/backend.c | $(OUT)/runtime
	$(COMPILE) -c $< -o $@

$(OUT)/main.o: $(HERE)main.c $(HEADERS) | $(OUT)/runtime
	$(COMPILE) -c $< -o $@

$(OUT)/files.o: $(HERE)files.S $(OUT)/model.dlg
	$(COMPILE) -Wa,-I$(OUT) -c $< -o $@

$(OUT)/model.dlg: $(HERE)make_model.py | $(OUT)/runtime
	python $< $(BACKEND) $(OUT)

$(OUT)/runtime:
	mkdir -p $@
