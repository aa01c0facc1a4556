add_library(lockstep_text STATIC
    added_tokens.c bpe.c byte_alphabet.c chat.c chat_encode.c chat_files.c chat_render.c configured_tokens.c decoder.c
    loading.c merges.c
    normal_form.c normalizer.c pattern.c pattern_syntax.c pipeline.c post_processor.c pre_tokenizer.c sentencepiece.c
    tokenizer.c tokenizer_class.c tokenizer_comparison.c tokenizer_config.c tokenizer_folder.c unicode.c vocabulary.c)
target_compile_definitions(lockstep_text PRIVATE PCRE2_CODE_UNIT_WIDTH=8)
target_link_libraries(lockstep_text
    PUBLIC lockstep_common lockstep_jinja
    PRIVATE lockstep_proto PkgConfig::pcre2 PkgConfig::sodium PkgConfig::utf8proc PkgConfig::xxhash)
