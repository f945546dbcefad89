"""The schemas in schema/, as the decoder needs them. A test holds the two together."""


class Kind:
    Nothing, Bool, Int, Float, Text, DType, Ints, Tuple, Symbol, Call, Sum, Graph = range(12)


class Encoding:
    Raw, Nibbles, Zeros = range(3)


# Each table's fields in order, as name:type, then ! if it is required, or =default.
TABLES = {
    "Literal": "kind:ubyte ints:[long] floats:[double] text:string items:[Literal] graph:Graph",
    "Quantization": (
        "shape:[long] scale:uint zero_point:uint uniform:bool only_scale:float reciprocal:float "
        "only_zero_point:int qmin:long qmax:long"
    ),
    "Type": "dtype:string! shape:Literal! quantization:Quantization",
    "Op": "name:string! version:uint attribute_names:[string] attribute_values:[Literal]",
    "Value": "name:string! type:uint constant:int=-1",
    "Node": "op:uint inputs:[uint] outputs:[uint] source_names:[string] source_lines:[uint]",
    "Graph": "types:[Type] ops:[Op] lines:[string] values:[Value] nodes:[Node] inputs:[uint] outputs:[uint]",
    "Blob": "name:string! constant:uint",
    "Payload": "graph:Graph! opaque:bool data:[ubyte] blobs:[Blob] target:string",
    "Constant": "offset:ulong size:ulong encoding:ubyte",
    "Step": (
        "backend:string backend_version:string package:string ops:[string] inputs:[uint] outputs:[uint] "
        "payload:[ubyte]!"
    ),
    "Declined": "node:string! op:string! backend:string! reason:string! line:string",
    "Variant": "size_names:[string] size_values:[long] values:Graph! steps:[Step] declined:[Declined]",
    "Tree": "kind:string! children:[Tree] keys:Literal! value:Literal!",
    "Guard": "condition:Literal! text:string!",
    "Method": (
        "name:string! inputs:Graph! arguments:Tree! positional:uint result:Tree! reads:[string] "
        "writes:[string] mutates:[uint] guards:[Guard] variants:[Variant]"
    ),
    "Program": "constants:[Constant] state:Graph! methods:[Method]",
}
