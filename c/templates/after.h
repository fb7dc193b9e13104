#define RS_OPTIONS {sizeof(rs_options), NULL, 0, 0, 0, 0, 0}

// The type of one value, or of any number of them: a message's name, or uint8_t to uint64_t, int8_t to int64_t, float,
// double, rs_f16, rs_bf16 or char.
#define RS_TYPE(T) (&rs_types_of_##T[0])
#define RS_SLICE(T) (&rs_types_of_##T[1])

// Defines a struct and its type. A field is (type, name), or (type, name, length) for an array. An array of char is text.
// The struct must have no padding. Ids run from 1, and differ among the types of a channel.
//
//     RS_MESSAGE(Tick, 1, (uint64_t, id) (double, price) (char, symbol, 8));
#define RS_MESSAGE(T, id, fields) RS_MESSAGE_ALIGNED(T, id, 1, fields)

// As RS_MESSAGE, aligned to at least so many bytes, up to 64.
#define RS_MESSAGE_ALIGNED(T, id, align, fields)                                                                  \
    typedef struct __attribute__((aligned(align))) T { RS_END_(RS_MEMBERS_A_ fields) } T;                         \
    RS_GLOBAL_ const rs_field rs_fields_of_##T[] = {RS_END_(RS_FIELDS_A_ fields)};                                \
    RS_DESCRIBE_(T, #T, id, rs_fields_of_##T, sizeof rs_fields_of_##T / sizeof(rs_field))                         \
    RS_ASSERT_(sizeof(T) == 0 RS_END_(RS_SIZES_A_ fields), #T " has padding: reorder its fields, or add one")

// What follows serves those macros. Each pair calls the other until the fields run out.
#define RS_END_(...) RS_PASTE_END_(__VA_ARGS__)
#define RS_PASTE_END_(...) __VA_ARGS__##END
#define RS_PICK_(a, b, c, chosen, ...) chosen
#define RS_ONE_(T, name) T name;
#define RS_MANY_(T, name, length) T name[length];
#define RS_MEMBERS_A_(...) RS_PICK_(__VA_ARGS__, RS_MANY_, RS_ONE_, ~)(__VA_ARGS__) RS_MEMBERS_B_
#define RS_MEMBERS_B_(...) RS_PICK_(__VA_ARGS__, RS_MANY_, RS_ONE_, ~)(__VA_ARGS__) RS_MEMBERS_A_
#define RS_MEMBERS_A_END
#define RS_MEMBERS_B_END
#define RS_FIELD_(T, name, length, ...) {#name, &rs_types_of_##T[0], length, 0},
#define RS_FIELDS_A_(...) RS_FIELD_(__VA_ARGS__, 0, ~) RS_FIELDS_B_
#define RS_FIELDS_B_(...) RS_FIELD_(__VA_ARGS__, 0, ~) RS_FIELDS_A_
#define RS_FIELDS_A_END
#define RS_FIELDS_B_END
#define RS_SIZE_(T, name, length, ...) + sizeof(T) * (length)
#define RS_SIZES_A_(...) RS_SIZE_(__VA_ARGS__, 1, ~) RS_SIZES_B_
#define RS_SIZES_B_(...) RS_SIZE_(__VA_ARGS__, 1, ~) RS_SIZES_A_
#define RS_SIZES_A_END
#define RS_SIZES_B_END

#ifdef __cplusplus
#define RS_GLOBAL_ inline
#define RS_ASSERT_ static_assert
#define RS_OVERLOAD_(T) inline rs_type *rs_types_of(const T *) { return rs_types_of_##T; }
#else
#define RS_GLOBAL_ static __attribute__((unused))
#define RS_ASSERT_ _Static_assert
#define RS_OVERLOAD_(T)
#endif

#define RS_DESCRIBE_(T, name, id, fields, count)                                                                  \
    RS_GLOBAL_ rs_type rs_types_of_##T[2] = {{name, fields, count, id, sizeof(T), __alignof__(T), false, 0, NULL}, \
                                             {name, fields, count, id, sizeof(T), __alignof__(T), true, 0, NULL}}; \
    RS_OVERLOAD_(T)

typedef struct rs_f16 { uint16_t bits; } rs_f16;
typedef struct rs_bf16 { uint16_t bits; } rs_bf16;

RS_DESCRIBE_(char, "char", 0x72530001, NULL, 0)
RS_DESCRIBE_(uint8_t, "u8", 0x72530001, NULL, 0)
RS_DESCRIBE_(int8_t, "i8", 0x72530002, NULL, 0)
RS_DESCRIBE_(uint16_t, "u16", 0x72530003, NULL, 0)
RS_DESCRIBE_(int16_t, "i16", 0x72530004, NULL, 0)
RS_DESCRIBE_(uint32_t, "u32", 0x72530005, NULL, 0)
RS_DESCRIBE_(int32_t, "i32", 0x72530006, NULL, 0)
RS_DESCRIBE_(uint64_t, "u64", 0x72530007, NULL, 0)
RS_DESCRIBE_(int64_t, "i64", 0x72530008, NULL, 0)
RS_DESCRIBE_(float, "f32", 0x72530009, NULL, 0)
RS_DESCRIBE_(double, "f64", 0x7253000a, NULL, 0)
RS_DESCRIBE_(rs_f16, "f16", 0x7253000b, NULL, 0)
RS_DESCRIBE_(rs_bf16, "bf16", 0x7253000c, NULL, 0)

#endif
